// Calls to the server. Every URL is relative to this file, so that the page works under a proxy's sub-path.

const ROOT = new URL("..", import.meta.url);
const CHAT = "v1/chat/completions";
const KEY_ITEM = `lastword key ${ROOT.pathname}`;

export const savedKey = () => sessionStorage.getItem(KEY_ITEM);
export const saveKey = (key) => sessionStorage.setItem(KEY_ITEM, key);

async function call(path, { headers, ...options }) {
  const key = savedKey() && { Authorization: `Bearer ${savedKey()}` };
  const response = await fetch(new URL(path, ROOT), { headers: { ...headers, ...key }, ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, code: body?.error?.code });
}

export const get = async (path) => (await call(path, { signal: AbortSignal.timeout(10_000) })).json();

export async function* chatChunks(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call(CHAT, { method: "POST", headers: { "Content-Type": "application/json" }, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// The key stays a variable, so that the line is safe to share.
export function asCurl(request) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quote(new URL(CHAT, ROOT).href)}`,
    ...(savedKey() ? ['-H "Authorization: Bearer $LASTWORD_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${quote(JSON.stringify(request))}`,
  ].join(" \\\n  ");
}
