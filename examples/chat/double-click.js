// By the second click of a double-click, another button may be under the pointer.

export const DOUBLE_CLICK_MS = 700;
const NEAR_PX = 12;

/** It goes by time and place, as a double tap does not always set a click's `detail` to 2. */
export function ignoreSecondClicks() {
  let first = null;
  const check = (click) => {
    const isFromKeyboard = click.detail === 0;
    if (isFromKeyboard || !click.target.closest("button, a")) return;
    const isSecond =
      first &&
      click.timeStamp - first.timeStamp < DOUBLE_CLICK_MS &&
      Math.hypot(click.clientX - first.clientX, click.clientY - first.clientY) < NEAR_PX;
    if (isSecond) {
      click.preventDefault();
      click.stopPropagation();
    } else {
      first = click;
    }
  };
  document.addEventListener("click", check, { capture: true });
}

/** Enter on a button or a link moves the focus to `box`, where a second one would send a draft. */
export function ignoreSecondEnters(box) {
  let firstAt = -Infinity;
  box.addEventListener("input", () => (firstAt = -Infinity));
  const check = (press) => {
    if (press.key !== "Enter" || press.shiftKey) return;
    if (press.target !== box) {
      firstAt = press.timeStamp;
    } else if (press.repeat || press.timeStamp - firstAt < DOUBLE_CLICK_MS) {
      press.preventDefault();
      press.stopPropagation();
    }
  };
  document.addEventListener("keydown", check, { capture: true });
}
