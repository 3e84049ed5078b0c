import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { chmodSync, mkdtempSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { test } from "node:test";

import { OMITTED, parsePatch, reviewOf } from "../src/core/patch.ts";

type Files = Record<string, string>;

/** Return what real git prints for a change, with the daemon's options. */
function patchOf(before: Files, after: Files, context = 100_000_000, edit = (_place: string) => {}): string {
  const cwd = mkdtempSync(`${tmpdir()}/agentguard-`);
  const env = { PATH: process.env["PATH"], GIT_CONFIG_NOSYSTEM: "1" };
  const git = (...words: string[]) => execFileSync("git", words, { cwd, env, encoding: "utf8", stdio: "pipe" });
  try {
    git("init");
    const trees = [before, after].map((files) => {
      for (const [name, text] of Object.entries(files)) writeFileSync(`${cwd}/${name}`, text);
      if (files === after) edit(cwd);
      git("add", "-A");
      for (const name of Object.keys(files)) rmSync(`${cwd}/${name}`);
      return git("write-tree").trim();
    });
    return git("diff-tree", "-r", "--patch", "--find-renames", `--unified=${context}`, ...trees);
  } finally {
    rmSync(cwd, { recursive: true });
  }
}

const numbered = Array.from({ length: 40 }, (_, at) => `line ${at + 1}`);
const text = (lines: string[]) => lines.map((line) => `${line}\n`).join("");

test("both sides come back whole, also if their lines look like a patch", () => {
  const words = ["", "a", "diff --git a/x b/x", "@@ -1 +1 @@", "--- a/x", "+++ b/x", "-", "+", "\\ x", "rename to y"];
  let seed = 1;
  const next = (below: number) => (seed = (seed * 48271) % 2147483647) % below;
  const side = (mark: string): Files =>
    Object.fromEntries(
      numbered.map((name) => [
        name,
        text([...Array.from({ length: next(12) }, () => words[next(words.length)] ?? ""), mark]),
      ]),
    );
  const [before, after] = [side("old"), side("new")];
  const files = parsePatch(patchOf(before, after));
  assert.deepEqual(Object.fromEntries(files.map((file) => [file.path, text(file.before)])), before);
  assert.deepEqual(Object.fromEntries(files.map((file) => [file.path, text(file.after)])), after);
});

test("odd names are read as they are", () => {
  const names = ["a b", 'q"uote', "back\\slash", "new\nline", "tab\t", "é 日本😀", " b", "constructor"];
  const files = parsePatch(patchOf({}, Object.fromEntries(names.map((name) => [name, name]))));
  assert.deepEqual(files.map(({ path }) => path).toSorted(), names.toSorted());
  assert.equal(parsePatch('diff --git "a/x\\377\\303\\251" "b/x\\377\\303\\251"\n')[0]?.path, "x\\udcffé");
});

test("what the lines cannot show is a fact", () => {
  const before = { gone: "gone\n", "old name": text(numbered), script: "script\n", image: "\0a" };
  const after = { "né w": text(numbered), script: "script\n", image: "\0b" };
  const patch = patchOf(before, after, 3, (place) => {
    chmodSync(`${place}/script`, 0o755);
    symlinkSync("elsewhere", `${place}/link`);
  });
  assert.deepEqual(Object.fromEntries(parsePatch(patch).map((file) => [file.path, file.facts])), {
    gone: ["deleted"],
    image: ["binary"],
    link: ["new symbolic link"],
    "né w": ["renamed from old name"],
    script: ["now executable"],
  });
});

test("lines keep their numbers where the patch omits some", () => {
  const after = ["first", ...numbered.with(29, "changed")];
  for (const context of [0, 3]) {
    const [file] = parsePatch(patchOf({ a: text(numbered) }, { a: text(after) }, context));
    assert.deepEqual([file?.before[29], file?.after[30], file?.after[15]], ["line 30", "changed", OMITTED]);
    assert.deepEqual([file?.added, file?.removed], [2, 1]);
  }
  assert.throws(() => parsePatch("diff --git a/a b/a\n@@ -999999999 +999999999 @@\n-a\n+b\n"), /too long to show/);
});

test("hidden characters and changed line ends are seen", () => {
  const before = { crlf: "a\r\nb\r\n", ends: "a\n", hidden: "a\n", last: "a\n" };
  const after = { crlf: "a\r\nc\r\n", ends: "a\r\n", hidden: "\ta\rb\u202e\u2028\x1b[2J\n", last: "a" };
  assert.deepEqual(
    parsePatch(patchOf(before, after)).map((file) => file.after),
    [["a", "c"], ["a\\r"], ["\ta\\rb\\u202e\\u2028\\x1b[2J"], ["a", "\\ No newline at end of file"]],
  );
});

test("held files come first, also those of a held directory and those renamed from a held path", () => {
  const heads = ["a", "constructor", "hooks/deep/x", "lock", "z"].map((path) => `diff --git a/${path} b/${path}\n`);
  const patch = `${heads.join("")}diff --git a/.envrc b/moved\nrename from .envrc\nrename to moved\n`;
  const files = reviewOf(patch, {
    held: { "hooks/": "many", z: "it runs", ".envrc": "direnv" },
    flagged: { lock: "odd" },
    left: [],
  });
  assert.deepEqual(
    files.map(({ path, held, flagged }) => `${path} ${held ?? flagged ?? "-"}`),
    ["hooks/deep/x many", "z it runs", "moved direnv", "lock odd", "a -", "constructor -"],
  );
  assert.ok(reviewOf(patch, { held: { "./": "all" }, flagged: {}, left: [] }).every(({ held }) => held === "all"));
});
