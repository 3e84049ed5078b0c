// Drives Chromium for a test. It reads a JSON array a line: a selector, a method and its arguments. It prints the result.

const [library, executablePath] = process.argv.slice(2);

async function main() {
  const browser = await require(library).chromium.launch({ executablePath });
  const page = await browser.newPage({ viewport: { width: 1360, height: 800 } });
  page.setDefaultTimeout(120_000);
  const devices = { page, keyboard: page.keyboard, mouse: page.mouse };
  for await (const line of require("node:readline").createInterface({ input: process.stdin })) {
    const [target, method, ...args] = JSON.parse(line);
    try {
      const value = await (devices[target] ?? page.locator(target))[method](...args);
      console.log(JSON.stringify({ value: target === "page" ? null : (value ?? null) }));
    } catch (error) {
      console.log(JSON.stringify({ error: error.message }));
    }
  }
  await browser.close();
}

main();
