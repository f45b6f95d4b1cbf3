// The page follows the system's light or dark theme, until its button chooses the other one.

const THEME = "harvester-theme";
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function systemTheme() {
  return prefersDark.matches ? "dark" : "light";
}

export function setUpTheme(button) {
  const root = document.documentElement;
  const other = () => (root.dataset.theme === "dark" ? "light" : "dark");
  const apply = () => {
    root.dataset.theme = localStorage.getItem(THEME) ?? systemTheme();
    button.textContent = other() === "dark" ? "Dark theme" : "Light theme";
  };
  button.onclick = () => {
    if (other() === systemTheme()) localStorage.removeItem(THEME);
    else localStorage.setItem(THEME, other());
    apply();
  };
  prefersDark.onchange = apply;
  apply();
}
