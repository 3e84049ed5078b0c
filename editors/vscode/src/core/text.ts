/** Keeps a sandbox's words from acting as anything but text. */

const HIDDEN = /[^\P{C}\t]|[^\P{Z} ]/gu;
const SHORT: Record<string, string> = { "\n": "\\n", "\r": "\\r" };

function spelled(character: string): string {
  const code = (character.codePointAt(0) ?? 0).toString(16);
  const [mark, digits] = code.length <= 2 ? ["x", 2] : code.length <= 4 ? ["u", 4] : ["U", 8];
  return SHORT[character] ?? `\\${mark}${code.padStart(digits, "0")}`;
}

/** Spell out each character that would break, reorder or hide a line. */
export function visible(text: string): string {
  return text.replace(HIDDEN, spelled);
}

/** Do as `visible` for each line. */
export function visibleLines(text: string): string {
  return text.split("\n").map(visible).join("\n");
}

/** Put a bar before each line, so that none can pass for the extension's own. */
export function quoted(text: string): string {
  return visibleLines(text.replace(/\n$/, "")).replace(/^/gm, "| ");
}

/** Prepare text for a notification or a view's message, where `[label](command:...)` would become a link. */
export function withoutLinks(text: string): string {
  return visible(text).replaceAll("](", "] (");
}

/** Prepare text for a label in which `$(name)` would become an icon. */
export function withoutIcons(text: string): string {
  return visible(text).replaceAll("$(", "$ (");
}

export function shortened(text: string, most: number): string {
  return text.length > most ? `${text.slice(0, most - 1).toWellFormed()}…` : text;
}

export function count(number: number, noun: string): string {
  return `${number} ${noun}${number === 1 ? "" : "s"}`;
}
