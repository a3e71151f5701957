// A session from Node, with nothing but the proto. Its argument is the path of executor.proto.

import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const { EXECUTOR_ADDRESS = "127.0.0.1:50051", EXECUTOR_TOKEN } = process.env;
const proto = protoLoader.loadSync(process.argv[2], { enums: String, defaults: true });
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
