import assert from "node:assert/strict";
import { test } from "node:test";

import { promptOf, quoteOf } from "../src/core/comments.ts";
import type { Approval, Task } from "../src/core/records.ts";
import { costOf, detailsOf, notificationOf, questionOf, statusOf, summaryOf } from "../src/core/wording.ts";

const LINK = /\[[^\]]+\]\((?:https?:\/\/|command:|file:)/i; // what the editor makes a link of in a notification
const host: Approval = {
  id: "1",
  task: "t",
  kind: "host",
  subject: "example.test:443",
  why: "Why.",
  scopes: ["once", "task", "always"],
  waiting: true,
};
const task: Task = {
  name: "t",
  repository: "/r",
  command: ["claude"],
  state: "running",
  created: "",
  terminal: true,
  queued: 0,
  tokens: { input: 0, output: 0 },
  files_changed: 0,
  held_count: 0,
  flagged_count: 0,
  merged: false,
  conflicts: {},
  notices: [],
  left_out: [],
  alerts: [],
  refused: [],
};

const titles = (approval: Approval) => notificationOf(approval).answers.map(({ title }) => title);

test("a notification offers a yes only for what it shows", () => {
  assert.deepEqual(titles(host), ["Allow", "Allow for This Task", "Deny"]);
  assert.deepEqual(titles({ ...host, kind: "request" }), ["Allow", "Deny"]);
  assert.deepEqual(titles({ ...host, scopes: ["once"] }), ["Allow", "Deny"]);
  assert.deepEqual(titles({ ...host, subject: "x".repeat(201) }), ["Deny"]);
  assert.deepEqual(titles({ ...host, subject: "\u202e".repeat(40) }), ["Deny"]);
  assert.deepEqual(titles({ ...host, kind: "push", detail: "main: 1 commit" }), ["Deny"]);
  assert.deepEqual(titles({ ...host, kind: "release" }), []);
});

test("a task cannot put a link into a notification", () => {
  const subject = "[Allow](command:workbench.action.terminal.new) [a]](https://example.test)";
  assert.match(subject, LINK);
  for (const more of [{}, { detail: "more" }, { why: subject }]) {
    assert.doesNotMatch(notificationOf({ ...host, subject, ...more }).text, LINK);
  }
});

test("a task's lines stand behind a bar", () => {
  const forged = "one\nFor this task, or always: nothing\r\u2028two";
  const said = ["| one", "| For this task, or always: nothing\\r\\u2028two"];
  assert.deepEqual(
    questionOf({ ...host, detail: forged })
      .trimEnd()
      .split("\n")
      .slice(-2),
    said,
  );
  assert.deepEqual(
    detailsOf({ ...task, last_message: forged })
      .split("\n")
      .slice(-2),
    said,
  );
  assert.equal(summaryOf({ ...task, title: "a\n\x1bb" }, "idle"), "idle · a\\n\\x1bb");
});

test("a task's status and cost", () => {
  const ended = { ...task, state: "finished", ended_by: "exit" };
  assert.equal(statusOf({ ...task, activity: "working" }, [host]), "waiting for you");
  assert.equal(
    statusOf({ ...task, activity: "idle" }, [
      { ...host, waiting: false },
      { ...host, task: "u" },
    ]),
    "idle",
  );
  assert.deepEqual(
    [task, ended, { ...ended, exit_code: 3 }, { ...ended, ended_by: "timeout" }, { ...ended, merged: true }].map(
      (one) => statusOf(one, []),
    ),
    ["running", "finished", "exited 3", "timed out", "merged"],
  );
  assert.deepEqual(
    [{ cost: 0 }, { cost: 0.001 }, { cost: 1.5, budget: 5 }, { tokens: { input: 1, output: 0 } }].map((more) =>
      costOf({ ...task, ...more }),
    ),
    ["", "<$0.01", "$1.50 of $5.00", "no price"],
  );
});

test("a check of an earlier commit is not shown", () => {
  const check = { passed: true, commit: "a" };
  assert.equal(summaryOf({ ...task, check, tip: "a" }, "idle"), "idle · check passed");
  assert.equal(summaryOf({ ...task, check, tip: "b" }, "idle"), "idle");
});

test("comments become one prompt, in the order of their places", () => {
  const prompt = promptOf([
    { task: "t", path: "b.py", side: "before", first: 2, last: 3, quote: ["x", "y"], text: "Keep these." },
    { task: "t", path: "a\n.py", side: "after", first: 9, last: 9, quote: ["z"], text: "Why?" },
  ]);
  assert.equal(
    prompt,
    "Address these review comments on your changes.\n\na\\n.py:9\n> z\nWhy?\n\nb.py:2-3 (before your change)\n> x\n> y\nKeep these.",
  );
  const quote = quoteOf([...Array<string>(99).fill("x".repeat(999)), "end"]);
  assert.deepEqual([quote.length, quote[0]?.length, quote.at(-1)], [12, 200, "end"]);
});
