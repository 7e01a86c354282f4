// Helpers for drawing. All text goes in through textContent, so none of it is ever read as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text; // or an alert is read out again
}

/** An element that is hidden hands its focus to `heir`. */
export function setShown(id, isShown, heir = "text") {
  if (!isShown && document.activeElement === byId(id)) byId(heir).focus({ preventScroll: true });
  byId(id).hidden = !isShown;
}

/** Redraws only the items that changed, so that focus and selected text stay where they are. */
export function drawList(list, items, drawItem) {
  const drawn = new Map([...list.children].map((child) => [child.shows, child]));
  const children = items.map((item) => {
    const shows = JSON.stringify(item);
    const child = drawn.get(shows) ?? Object.assign(drawItem(item), { shows });
    drawn.delete(shows);
    return child;
  });
  for (const child of drawn.values()) child.remove();
  children.forEach((child, index) => {
    if (list.children[index] !== child) list.insertBefore(child, list.children[index] ?? null);
  });
}

/** A reader at the end stays at the end. Any other keeps the same rows in the same place. */
export function keepingPlace(scroller, list, change) {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  const topOf = (row) => row.getBoundingClientRect().top;
  const rows = isAtEnd ? [] : [...list.children].map((row) => ({ row, top: topOf(row) }));
  change();
  const anchor = rows.find(({ row, top }) => row.isConnected && top >= topOf(scroller));
  const shift = anchor ? topOf(anchor.row) - anchor.top : 0;
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
  else if (shift) scroller.scrollTop += shift;
}
