// The program behind `run_code` for JavaScript. It is sent as text to the sandbox's own Node.js.
//
// The main thread evaluates code through V8's inspector, in the REPL mode of a browser's console: `let` may be declared
// again, and `await` works at the top level. The session is within the process, and opens no port. A second thread owns
// the socket `fd`, so that it can stop code that never yields. It gets a line for each call, and an empty line for an
// interrupt.
"use strict";

const { Session } = require("inspector");
const util = require("util");
const { promiseHooks } = require("v8");
const vm = require("vm");
const { Worker } = require("worker_threads");

// As in `interpreter.py` and `rich_results.py`.
const MAX_VALUE = 16_000;
const MAX_MESSAGE = 2_000;
const MAX_TRACEBACK = 8_000;
const MAX_VARIABLES = 100;
const MAX_WORD = 50;
const MAX_RESULTS = 50;
const MAX_RESULT_CHARACTERS = 10_000_000;
const MAX_ROWS = 1000;
const PIECE = 32_000;

// The code may declare these names for itself.
const { Array, Atomics, Buffer, Error, JSON, Map, Object, Promise, Set, String } = globalThis;
const { process, setImmediate, setTimeout } = globalThis;

const MEDIA_TYPES = {
  png: "image/png",
  jpeg: "image/jpeg",
  svg: "image/svg+xml",
  html: "text/html",
  markdown: "text/markdown",
  latex: "text/latex",
  json: "application/json",
};
const BUNDLE = Symbol.for("Jupyter.display"); // the method by which a value gives its formats to Deno's notebooks

/** Relay calls and answers, and stop a call at an interrupt. This runs in the second thread. */
function relay() {
  const { parentPort, workerData } = require("worker_threads");
  const { fd, answering } = workerData;
  const socket = new (require("net").Socket)({ fd });
  const session = new (require("inspector").Session)();
  session.connectToMainThread();
  let id = 0;
  let open = false;
  let answer = null;
  let timer = null;
  let terminating = false;

  // A termination that is still pending would hit the next call, so the answer waits for it.
  function reply() {
    if (answer === null || terminating) return;
    socket.write(answer);
    clearInterval(timer);
    [open, answer, timer] = [false, null, null];
  }

  function terminate() {
    if (Atomics.load(answering, 0) !== id && !terminating) {
      terminating = true;
      session.post("Runtime.terminateExecution", () => {
        terminating = false;
        parentPort.postMessage({ id });
        reply();
      });
    }
    parentPort.postMessage({ id });
  }

  require("readline")
    .createInterface({ input: socket })
    .on("line", (line) => {
      if (line) {
        open = true;
        parentPort.postMessage({ id: ++id, code: JSON.parse(line).code });
      } else if (open && !timer) {
        parentPort.postMessage({ id }); // which is enough for code that waits
        timer = setInterval(terminate, 100);
      }
    })
    .on("close", () => process.kill(process.pid, "SIGKILL"));
  parentPort.on("message", (message) => {
    if (open && message.id === id) answer ??= message.lines;
    reply();
  });
}

const wellFormed = (text) => Buffer.from(text).toString();
const cut = (text, most) =>
  wellFormed(text.length <= most ? text : `${text.slice(0, most / 2 - 3)} ... ${text.slice(2 - most / 2)}`);
const inspect = (value) => cut(util.inspect(value, { depth: 4 }), MAX_VALUE);
const isPlain = (value) =>
  typeof value === "object" && value !== null && [Object.prototype, null].includes(Object.getPrototypeOf(value));

/** Return the first rows of an array of plain objects, or null for any other value. */
function tableOf(value) {
  const rows = Array.isArray(value) ? Array.from(value.slice(0, MAX_ROWS)) : [];
  if (!rows.length || !rows.every(isPlain)) return null;
  const columns = [...new Set(rows.flatMap((row) => Object.keys(row)))].slice(0, MAX_ROWS);
  const data = rows.map((row) => columns.map((key) => (Object.hasOwn(row, key) ? row[key] : null)));
  return { columns, index: rows.map((_, index) => index), data, total_rows: value.length };
}

function tableHtml({ columns, data }) {
  const text = (cell) => (typeof cell === "object" ? util.inspect(cell) : String(cell));
  const escape = (cell) => text(cell ?? "").replace(/[&<>"']/g, (found) => `&#${found.charCodeAt(0)};`);
  const row = (tag, cells) => `<tr>${cells.map((cell) => `<${tag}>${escape(cell)}</${tag}>`).join("")}</tr>`;
  const body = data.map((cells) => row("td", cells)).join("");
  return `<table><thead>${row("th", columns)}</thead><tbody>${body}</tbody></table>`;
}

function encoded(format, data) {
  if (format === "json") return JSON.stringify(data, (_, one) => (typeof one === "bigint" ? String(one) : one));
  if (typeof data === "string") return wellFormed(data);
  return Buffer.from(data).toString(format === "png" || format === "jpeg" ? "base64" : "utf8");
}

/** Return a value's formats by media type. */
function bundleOf(value, always) {
  if (typeof value?.[BUNDLE] === "function") return value[BUNDLE]();
  if (util.types.isUint8Array(value)) {
    const start = Buffer.from(value.subarray(0, 8)).toString("hex");
    if (start === "89504e470d0a1a0a") return { [MEDIA_TYPES.png]: value };
    if (start.startsWith("ffd8ff")) return { [MEDIA_TYPES.jpeg]: value };
  }
  const table = tableOf(value);
  if (table) return { [MEDIA_TYPES.html]: tableHtml(table), [MEDIA_TYPES.json]: table };
  return always && (Array.isArray(value) || isPlain(value)) ? { [MEDIA_TYPES.json]: value } : {};
}

/** One call, and its rich results. */
class Call {
  results = [];
  room = MAX_RESULT_CHARACTERS;
  truncated = false;

  constructor(id) {
    this.id = id;
    this.name = `cell-${id}`;
  }

  leaveOut(what) {
    this.truncated = true;
    process.stderr.write(`[agentguard: left out ${what}]\n`);
  }

  /** Add a value if it has a rich format, or with `always` in any case. */
  add(value, text, always) {
    const formats = {};
    try {
      const bundle = bundleOf(value, always) ?? {};
      for (const [format, type] of Object.entries(MEDIA_TYPES)) {
        if (bundle[type] !== undefined) formats[format] = encoded(format, bundle[type]);
      }
    } catch (error) {
      this.leaveOut(`a result's formats: ${error}`);
    }
    if (!always && !Object.keys(formats).length) return;
    if (this.results.length >= MAX_RESULTS) return this.leaveOut(`a result, since a call has at most ${MAX_RESULTS}`);
    const kept = {};
    for (const [format, data] of Object.entries({ text, ...formats })) {
      if (data?.length > this.room) {
        this.leaveOut(`a result's ${format}, since a call has at most ${MAX_RESULT_CHARACTERS} characters`);
      } else if (data) {
        kept[format] = data;
        this.room -= data.length;
      }
    }
    if (Object.keys(kept).length) this.results.push(kept);
  }

  /** Yield the results in pieces that each fit a frame, and split no surrogate pair. */
  *messages() {
    for (const [index, formats] of this.results.entries()) {
      for (const [format, data] of Object.entries(formats)) {
        for (let start = 0, end; start < data.length; start = end) {
          end = start + PIECE + (data.codePointAt(start + PIECE - 1) > 0xffff ? 1 : 0);
          yield { event: "displayed", index, format, data: data.slice(start, end) };
        }
      }
    }
  }
}

/** Return a value's type and a brief description, without calling the code's own methods. */
function summary(value) {
  if (value === null) return ["null", "null"];
  if (typeof value === "string") return ["string", value.length <= 40 ? inspect(value) : `length ${value.length}`];
  if (typeof value === "function") return ["function", ""];
  if (typeof value === "bigint" && !(-(2n ** 160n) < value && value < 2n ** 160n)) return ["bigint", ""];
  if (typeof value !== "object") return [typeof value, inspect(value)];
  if (util.types.isProxy(value)) return ["Proxy", ""];
  const own = (object, key) => object && Object.getOwnPropertyDescriptor(object, key)?.value;
  const name = own(own(Object.getPrototypeOf(value), "constructor"), "name");
  const type = typeof name === "string" && name ? name : "Object";
  if (Array.isArray(value) || util.types.isTypedArray(value)) return [type, `length ${value.length}`];
  return [type, value instanceof Map || value instanceof Set ? `size ${value.size}` : ""];
}

/** List the newest variables, without private names. */
function variables() {
  const found = new Map();
  for (const name of Object.getOwnPropertyNames(globalThis).filter((name) => !builtIn.has(name))) {
    found.set(name, () => Object.getOwnPropertyDescriptor(globalThis, name).value);
  }
  for (const name of post("Runtime.globalLexicalScopeNames").names) found.set(name, () => vm.runInThisContext(name));
  for (const name of found.keys()) declared.add(name);
  const named = [...declared].filter((name) => found.has(name) && !name.startsWith("_"));
  return named.slice(-MAX_VARIABLES).flatMap((name) => {
    try {
      return [[name, ...summary(found.get(name)())].map((word) => cut(word, MAX_WORD))];
    } catch {
      return []; // the code failed before it gave the name a value
    }
  });
}

/** Describe what was thrown. `line` is where V8 says that it was, which counts if the stack names no line of this call. */
function describe(call, thrown, line = null) {
  let [type, message, traceback] = ["Error", "", ""];
  try {
    if (util.types.isNativeError(thrown) || thrown instanceof Error) {
      type = String(thrown.name === "Error" ? thrown.constructor.name || "Error" : thrown.name);
      [message, traceback] = [String(thrown.message), String(thrown.stack)];
    } else {
      message = traceback = typeof thrown === "string" ? thrown : inspect(thrown);
    }
  } catch {
    // from the error's own getters
  }
  const lines = traceback.split("\n");
  const isFrame = (text) => /^\s+at /.test(text);
  const last = lines.findLastIndex((text) => !isFrame(text) || /\bcell-\d+:\d+/.test(text));
  const own = lines.filter(isFrame).findLast((text) => text.includes(`${call.name}:`));
  return {
    type: cut(type, MAX_WORD),
    message: cut(message, MAX_MESSAGE),
    traceback: cut(lines.slice(0, last + 1).join("\n"), MAX_TRACEBACK),
    line: Number(own?.match(/cell-\d+:(\d{1,9})/)?.[1]) || line,
  };
}

/** Send an inspector command that is answered at once. */
function post(method, parameters) {
  let answer;
  session.post(method, parameters, (_, result) => (answer = result));
  return answer;
}

/** Return the value that one of the inspector's remote objects stands for. */
function valueOf({ objectId, unserializableValue, value }) {
  const argument = objectId ? { objectId } : unserializableValue ? { unserializableValue } : { value };
  const functionDeclaration = "function (value) { this.value = value; }";
  post("Runtime.callFunctionOn", { objectId: holderId, functionDeclaration, arguments: [argument] });
  const found = holder.value;
  holder.value = undefined;
  return found;
}

/** Answer the call, unless that has been done. A termination may cut this short, and it is then called again. */
function finish(call, value, error) {
  if (call !== current) return;
  Atomics.store(answering, 0, call.id);
  const { truncated } = call;
  const messages = [...call.messages(), { event: "evaluated", value, error, variables: variables(), truncated }];
  post("Runtime.releaseObjectGroup", { objectGroup: call.name });
  worker.postMessage({ id: call.id, lines: messages.map((message) => `${JSON.stringify(message)}\n`).join("") });
  current = null;
}

/**
 * Have the inspector evaluate code, and resolve to its failure and its answer.
 *
 * The first promise that this makes is the code's own. It is kept until it settles: if it were collected, the inspector
 * would call back from within the garbage collector, at which V8 aborts.
 */
function inspectorEvaluate(parameters) {
  return new Promise((resolve) => {
    const callback = (...answer) => {
      unsettled.delete(callback);
      resolve(answer);
    };
    const stop = promiseHooks.onInit((promise) => {
      unsettled.set(callback, promise);
      stop();
    });
    session.post("Runtime.evaluate", parameters, callback);
    stop(); // code that does not compile makes none
  });
}

function evaluate(call, code) {
  const expression = `${rewriteImports(code)}\n//# sourceURL=${call.name}`;
  const parameters = { expression, replMode: true, awaitPromise: true, objectGroup: call.name };
  inspectorEvaluate(parameters).then(async ([failure, answer]) => {
    if (call !== current) return;
    if (failure) return finish(call, null, { ...INTERRUPTED, message: cut(failure.message, MAX_MESSAGE) });
    const details = answer.exceptionDetails;
    if (details) {
      const thrown = valueOf(details.exception ?? { value: details.text });
      const line = Math.min(details.lineNumber + 1, code.split("\n").length);
      return finish(call, null, describe(call, thrown, thrown instanceof SyntaxError ? line : null));
    }
    try {
      let value = valueOf(answer.result);
      if (util.types.isPromise(value)) value = await value;
      const text = value === undefined ? null : inspect(value);
      call.add(value, text, false);
      setImmediate(finish, call, text, null); // after any rejection that nothing handles
    } catch (thrown) {
      finish(call, null, describe(call, thrown));
    }
  });
}

/** Fail the call if the error is from its code, since it may be waiting for that callback. Print any other. */
function uncaught(thrown) {
  const error = describe(current ?? new Call(0), thrown);
  if (current && error.line) finish(current, null, error);
  else process.stderr.write(`Uncaught ${error.traceback}\n`);
}

const INTERRUPTED = { type: "Interrupted", message: "", traceback: "", line: null };
// The last call whose answer was begun. Its code has ended, so there is nothing to terminate.
const answering = new Int32Array(new SharedArrayBuffer(4));
const worker = new Worker(`(${relay})()`, { eval: true, workerData: { fd, answering }, stdout: true, stderr: true });
const session = new Session();
session.connect();
const holder = (globalThis.holder = {});
const holderId = post("Runtime.evaluate", { expression: "holder" }).result.objectId;
delete globalThis.holder;
globalThis.display = (...values) => values.forEach((value) => current?.add(value, inspect(value), true));
const builtIn = new Set(Object.getOwnPropertyNames(globalThis));
const declared = new Set(); // in the order in which they were first seen
const unsettled = new Map();
let current = null;

// A call's output must be in the pipe before its answer is.
for (const stream of [process.stdout, process.stderr]) stream._handle.setBlocking(true);
process.on("SIGINT", () => {}); // it is for the code's subprocesses
process.on("uncaughtException", uncaught).on("unhandledRejection", uncaught);
worker.on("error", (error) => {
  process.stderr.write(`${error.stack}\n`);
  process.exit(1);
});
worker.on("message", ({ id, code }) => {
  if (id > Atomics.load(answering, 0) && current?.id !== id) current = new Call(id); // also if its start was terminated
  if (code !== undefined) evaluate(current, code);
  else if (current?.id === id) setTimeout(finish, 5, current, null, INTERRUPTED); // after timers that are due
});
