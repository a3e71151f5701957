// A session over HTTP, with types that are made from the server's own /openapi.json.
// Set EXECUTOR_URL and EXECUTOR_TOKEN, then: npm install && npm run types && npm start
import { EventSourceParserStream } from "eventsource-parser/stream";
import createClient from "openapi-fetch";
import type { components, paths } from "./api.js";

type Schemas = components["schemas"];

const baseUrl = process.env.EXECUTOR_URL;
const headers = { Authorization: `Bearer ${process.env.EXECUTOR_TOKEN}` };
const api = createClient<paths>({ baseUrl, headers });

function ok<T>(reply: { data?: T; error?: Schemas["Failure"] }): T {
  if (reply.error) throw new Error(reply.error.error.message);
  return reply.data!;
}

async function* stream(body: Schemas["ExecuteRequest"]) {
  const bytes = ok(await api.POST("/v1/execute/stream", { body, parseAs: "stream" }))!;
  const events = bytes.pipeThrough(new TextDecoderStream()).pipeThrough(new EventSourceParserStream());
  for await (const { event, data } of events) {
    if (event === "error") ok({ error: JSON.parse(data) });
    yield JSON.parse(data) as Schemas["ExecuteStreamResponse"];
  }
}

const sessionId = ok(await api.POST("/v1/sessions", { body: { idleTimeout: "600s" } })).session!.id;
const params = { path: { session_id: sessionId } };
try {
  ok(
    await api.PUT("/v1/sessions/{session_id}/files/{path}", {
      params: { path: { session_id: sessionId, path: "in/numbers.txt" } },
      body: "20 22",
      bodySerializer: (content) => content, // as it is, and not as JSON
    }),
  );

  const code = "total = sum(map(int, open('in/numbers.txt').read().split())); total";
  const ran = ok(await api.POST("/v1/execute", { body: { sessionId, code } }));
  console.log(ran.status, ran.result);

  const report = "print('writing'); print(total, file=open('report.txt', 'w'))";
  for await (const event of stream({ sessionId, code: report })) {
    if (event.stdout) process.stdout.write(event.stdout);
    if (event.done) console.log(event.done.files.map((file) => file.path));
  }

  // Give this address to a user. It needs no token.
  const body = { path: "report.txt", seconds: 60 };
  const link = ok(await api.POST("/v1/sessions/{session_id}/links", { params, body }));
  console.log(await (await fetch(baseUrl + link.url)).text());
} finally {
  await api.DELETE("/v1/sessions/{session_id}", { params });
}
