// Turns JavaScript's imports into calls of a function, since Node.js gives no loader to code that the inspector evaluates.
//
// It is sent as text with `interpreter.js`, and the two share their scope. Patterns only find candidates: V8's parser
// says which are code, and not part of a string, a comment or a method's name. Every line keeps its number.
"use strict";

const LOADER = "_$load"; // as long as `import`, so that columns stay too
const MAX_IMPORTS = 200; // each costs a parse
const STATEMENT =
  /import\s*(?:([\w$]+)\s*,?\s*)?(?:\*\s*as\s+([\w$]+)\s*|\{([^}]*)\}\s*)?(?:from\s*)?("[^"\n]*"|'[^'\n]*')(?:\s*with\s*(\{[^}]*\}))?/y;

/** Return the syntax error of the code as an async function's body, or null. */
function syntaxError(code) {
  try {
    new (require("vm").Script)(`(async () => {\n${code}\n})`, { filename: "code", lineOffset: -1 });
    return null;
  } catch (error) {
    return error;
  }
}

/** Return declarations that bind what an import statement would. */
function declarations([whole, byDefault, namespace, named, specifier, attributes]) {
  const module = `await ${LOADER}(${specifier}${attributes ? `, { with: ${attributes.replaceAll("\n", " ")} }` : ""})`;
  const names = (named ?? "").replace(/\/\/.*|\/\*[^]*?\*\//g, "").replace(/\s+as\s+/g, ": ");
  const pattern = `{ ${byDefault ? `default: ${byDefault}, ` : ""}${names.replace(/\s+/g, " ")} }`;
  return `const ${pattern} = ${module}${namespace ? `, ${namespace} = ${module}` : ""};${whole.replace(/[^\n]/g, "")}`;
}

/** Rewrite the import statement at which the parser stops. Return null if there is none. */
function withoutFirstStatement(code) {
  const error = syntaxError(code);
  if (!error?.message.startsWith("Cannot use import statement")) return null;
  const [place, , caret] = error.stack.split("\n");
  const before = code.split("\n").slice(0, Number(place.split(":")[1]) - 1);
  const start = before.reduce((sum, line) => sum + line.length + 1, 0) + caret.indexOf("^");
  STATEMENT.lastIndex = start;
  const match = STATEMENT.exec(code);
  return match && code.slice(0, start) + declarations(match) + code.slice(start + match[0].length);
}

function rewriteImports(code) {
  if (!code.includes("import")) return code;
  for (let count = 0, next; count < MAX_IMPORTS && (next = withoutFirstStatement(code)); count++) code = next;
  for (const { index } of [...code.matchAll(/(?<![\w$#]|(?<!\.\.)\.)import(?=\s*\()/g)].slice(0, MAX_IMPORTS)) {
    const replaced = (word) => code.slice(0, index) + word + code.slice(index + LOADER.length);
    if (syntaxError(replaced("@")) && !syntaxError(replaced("a.b"))) code = replaced(LOADER);
  }
  return code;
}

globalThis[LOADER] = (specifier, options) => import(specifier, options);
