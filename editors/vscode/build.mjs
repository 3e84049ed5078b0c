// `node build.mjs extension` makes the extension's files, and `node build.mjs tests` its unit tests, in $OUT or dist/.

import { cpSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";

import { buildSync } from "esbuild";

// A changed file has a language of the extension's own, which only borrows a built-in grammar. So it gets its
// colours, and no language server reads it. These are the grammars' scopes, each with its files' extensions.
const GRAMMARS = {
  "source.c": "c h",
  "source.cpp": "cc cpp cxx hpp",
  "source.cs": "cs",
  "source.css": "css",
  "source.go": "go",
  "source.ini": "ini cfg toml",
  "source.java": "java",
  "source.js": "js mjs cjs jsx",
  "source.json.comments": "json jsonc",
  "source.python": "py pyi",
  "source.ruby": "rb",
  "source.rust": "rs",
  "source.shell": "sh bash",
  "source.sql": "sql",
  "source.swift": "swift",
  "source.ts": "ts mts cts",
  "source.tsx": "tsx",
  "source.yaml": "yaml yml",
  "text.html.basic": "html",
  "text.html.markdown": "md",
  "text.xml": "xml",
};

const part = process.argv[2];
const out = `${process.env.OUT ?? "dist"}/${part}`;
const options = {
  bundle: true,
  platform: "node",
  target: "node20",
  external: ["vscode"],
  outdir: out,
  logLevel: "error",
};

function addLanguage(contributes, scope, extensions) {
  const id = `agentguard-${scope.replaceAll(".", "-")}`;
  const scopeName = `source.${id}`;
  writeFileSync(`${out}/grammars/${id}.json`, JSON.stringify({ scopeName, patterns: [{ include: scope }] }));
  contributes.languages.push({ id, extensions });
  contributes.configurationDefaults[`[${id}]`] ??= { "diffEditor.ignoreTrimWhitespace": false };
  contributes.grammars.push({ language: id, scopeName, path: `grammars/${id}.json` });
}

function buildExtension() {
  buildSync({ ...options, entryPoints: ["src/extension.ts"] });
  const {
    scripts: _,
    dependencies: __,
    devDependencies: ___,
    ...manifest
  } = JSON.parse(readFileSync("package.json", "utf8"));
  mkdirSync(`${out}/grammars`);
  manifest.contributes.grammars = [];
  addLanguage(manifest.contributes, "source.diff", [" (patch)"]);
  for (const [scope, names] of Object.entries(GRAMMARS)) {
    addLanguage(
      manifest.contributes,
      scope,
      names.split(" ").flatMap((name) => [`.${name} (before)`, `.${name} (after)`]),
    );
  }
  writeFileSync(`${out}/package.json`, JSON.stringify(manifest, null, 2));
  writeFileSync(`${out}/.vscodeignore`, "");
  for (const name of ["media", "README.md"]) cpSync(name, `${out}/${name}`, { recursive: true });
  const bundled = ["dbus-native", "xml2js", "xmlbuilder"].map(
    (name) => `${name}\n\n${readFileSync(`node_modules/${name}/LICENSE`, "utf8")}`,
  );
  writeFileSync(
    `${out}/ThirdPartyNotices.txt`,
    [...bundled, `sax\n\n${readFileSync("node_modules/sax/LICENSE.md", "utf8")}`].join("\n"),
  );
}

if (!["extension", "tests"].includes(part)) throw new Error("Name what to build: extension or tests.");
rmSync(out, { recursive: true, force: true });
if (part === "extension") buildExtension();
else buildSync({ ...options, entryPoints: ["test/index.ts"] });
