/** Comments on a task's changes, and the prompt that they become. */

import { shortened, visible } from "./text.ts";

const QUOTED_LINES = 12;
const QUOTED_WIDTH = 200;

export interface LineComment {
  task: string;
  path: string;
  side: "before" | "after";
  /** The first and the last line, counted from 1. */
  first: number;
  last: number;
  quote: string[];
  text: string;
}

/** Return the lines as a comment quotes them. Of many, only the first and the last. */
export function quoteOf(lines: string[]): string[] {
  const kept = lines.length <= QUOTED_LINES ? lines : [...lines.slice(0, QUOTED_LINES - 2), "…", ...lines.slice(-1)];
  return kept.map((line) => shortened(line, QUOTED_WIDTH));
}

export function promptOf(comments: LineComment[]): string {
  const sorted = comments.toSorted((one, other) => one.path.localeCompare(other.path) || one.first - other.first);
  const parts = sorted.map(({ path, side, first, last, quote, text }) => {
    const place = `${visible(path)}:${first}${last > first ? `-${last}` : ""}`;
    return [
      side === "before" ? `${place} (before your change)` : place,
      ...quote.map((line) => `> ${line}`),
      text,
    ].join("\n");
  });
  return ["Address these review comments on your changes.", ...parts].join("\n\n");
}
