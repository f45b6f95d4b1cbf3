// Writes numbers and times for people.

const NUMBERS = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const SIZE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

export function count(number) {
  return NUMBERS.format(number);
}

export function plural(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

export function percent(part) {
  return `${Math.round(100 * part)}%`;
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), SIZE_UNITS.length - 1);
  const value = bytes / 1024 ** power;
  return `${Number(value.toFixed(value < 10 ? 1 : 0))} ${SIZE_UNITS[power]}`;
}

export function duration(seconds) {
  if (seconds < 10) return `${Number(seconds.toFixed(seconds < 1 ? 2 : 1))} s`;
  if (seconds < 60) return `${Math.floor(seconds)} s`;
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (hours < 1) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return hours < 24 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} d ${hours % 24} h`;
}

export function now() {
  return Date.now() / 1000;
}

export function ago(time) {
  const minutes = Math.floor((now() - time) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 48 * 60 ? `${Math.floor(minutes / 60)} h ago` : `${Math.floor(minutes / 1440)} d ago`;
}

/** Gives the time of day, and the date too unless that is today. */
export function moment(time, { seconds = true } = {}) {
  const date = new Date(1000 * time);
  const clock = date.toTimeString().slice(0, seconds ? 8 : 5);
  if (date.toDateString() === new Date().toDateString()) return clock;
  return `${date.toLocaleDateString("en", { month: "short", day: "numeric" })} ${clock}`;
}

export function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}

export function capitalised(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}
