// All text enters the page through `textContent`. The content security policy forbids anything else.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

/** Sets the text of each descendant that has one of these classes. Unchanged text is left alone, and stays selected. */
export function fill(element, texts) {
  for (const [name, text] of Object.entries(texts)) {
    const part = element.querySelector(`.${name}`);
    if (part.textContent !== String(text)) part.textContent = text;
  }
}

/** Gives `parent` one child for each [key, value]. A key keeps its element, so that a change can be animated. */
export function showEach(parent, template, entries, update) {
  const unwanted = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const children = [...entries].map(([key, value]) => {
    const child = unwanted.get(String(key)) ?? fromTemplate(template);
    unwanted.delete(String(key));
    child.dataset.key = key;
    update(child, value, key);
    return child;
  });
  unwanted.forEach((child) => child.remove());
  children.forEach((child, place) => {
    if (parent.children[place] !== child) parent.insertBefore(child, parent.children[place] ?? null);
  });
}

/** The style sheet picks a colour for each name that it knows. Any other gets one from its spelling. */
export function colourAs(element, name) {
  element.dataset.colour = name;
  element.style.setProperty("--hue", [...name].reduce((hue, letter) => (hue * 31 + letter.codePointAt(0)) % 360, 0));
}
