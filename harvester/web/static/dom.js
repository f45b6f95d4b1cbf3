// Builds elements, and updates the page in place. Strings only ever become text nodes, never markup.

const SVG = "http://www.w3.org/2000/svg";

/** Makes an element. `attributes` may hold `style` as an object, and handlers such as `onclick`. */
export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS(SVG, tag), attributes, children);
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value === null || value === undefined) continue;
    if (name.startsWith("on")) element[name] = value;
    else if (name === "style") setStyle(element, value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

function setStyle(element, style) {
  for (const [property, value] of Object.entries(style)) element.style.setProperty(property, value);
}

/**
 * Makes a container's content equal to `children`, and touches only what differs.
 * So an update disturbs no focus, selection, scrolling or half-typed text.
 */
export function render(container, ...children) {
  patchChildren(container, h("div", {}, children));
}

const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit", "onkeydown"];

function patchChildren(current, wanted) {
  const keyed = new Map([...current.children].filter(keyOf).map((child) => [keyOf(child), child]));
  const wantedKeys = new Set([...wanted.children].map(keyOf));
  for (const [key, child] of keyed) if (!wantedKeys.has(key)) child.remove();
  let next = current.firstChild;
  for (const node of [...wanted.childNodes]) {
    const old = keyOf(node) ? keyed.get(keyOf(node)) : next;
    if (old?.nodeName === node.nodeName && keyOf(old) === keyOf(node)) {
      if (old === next) next = next.nextSibling;
      else current.insertBefore(old, next);
      patch(old, node);
    } else {
      current.insertBefore(node, next);
    }
  }
  while (next) {
    const surplus = next;
    next = next.nextSibling;
    surplus.remove();
  }
}

/** An element with a `data-key` stays the same element when its siblings come and go. */
function keyOf(node) {
  return node.dataset?.key;
}

function patch(current, wanted) {
  if (current.nodeType === Node.TEXT_NODE) {
    if (wanted.data.startsWith(current.data)) current.appendData(wanted.data.slice(current.length));
    else current.data = wanted.data;
    return;
  }
  for (const name of current.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) current.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (current.getAttribute(name) === value) continue;
    if (name === "style")
      current.style.cssText = value; // The policy forbids setting it as an attribute.
    else current.setAttribute(name, value);
  }
  for (const name of HANDLERS) current[name] = wanted[name];
  const isField = current.matches("input[value], select");
  const value = wanted.value;
  patchChildren(current, wanted);
  if (isField && current !== document.activeElement) current.value = value;
}
