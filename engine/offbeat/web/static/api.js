// Requests to the service, with its token if one was given.

const PATIENCE_MS = { GET: 8000, POST: 25_000 };

export class Refusal extends Error {
  constructor(status, detail) {
    super(typeof detail === "string" ? detail : `the service answered ${status}`);
    this.status = status;
  }
}

/** With a body, it is a POST of that as JSON. */
export function request(path, body) {
  const token = sessionStorage.getItem("token");
  const method = body ? "POST" : "GET";
  const headers = body ? { "Content-Type": "application/json" } : {};
  if (token) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}`;
  return fetch(`api/${path}`, { method, headers, body: body && JSON.stringify(body), signal: AbortSignal.timeout(PATIENCE_MS[method]) });
}
