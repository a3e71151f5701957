// A session from Node, with nothing but the proto. Put executor.proto beside it.

import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const { EXECUTOR_ADDRESS = "127.0.0.1:50051", EXECUTOR_TOKEN } = process.env;
const path = process.argv[2] ?? fileURLToPath(new URL("executor.proto", import.meta.url));
const proto = protoLoader.loadSync(path, { enums: String, defaults: true });
const { ExecutorService } = grpc.loadPackageDefinition(proto).executor.v1;
const client = new ExecutorService(EXECUTOR_ADDRESS, grpc.credentials.createInsecure());
const metadata = new grpc.Metadata();
if (EXECUTOR_TOKEN) metadata.set("authorization", `Bearer ${EXECUTOR_TOKEN}`);
const call = (method, request) => promisify(client[method]).call(client, request, metadata);

const { session } = await call("CreateSession", {});
try {
  for (const code of ["x = 6", "x / 0", "x * 7"]) {
    const { status, codeOutput } = await call("Execute", { sessionId: session.id, code });
    console.log(status, codeOutput);
  }
} finally {
  await call("DeleteSession", { sessionId: session.id });
  client.close();
}
