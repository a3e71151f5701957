// Leads Node's connections through the proxy, which few of its versions do by themselves.
// fetch, http and https all connect by way of these functions.
"use strict";
const net = require("node:net");
const tls = require("node:tls");

const proxy = new URL(process.env.https_proxy ?? "http://unset");
const own = new Set([proxy.hostname, ...(process.env.no_proxy ?? "").split(",")]);
const { connect } = net;
const connectTls = tls.connect;

function leadsOut(options) {
  const { host, port, socket } = options ?? {};
  return Boolean(proxy.port && host && port && !socket && !own.has(host));
}

function tunnel({ host, port, timeout }) {
  const socket = connect({ host: proxy.hostname, port: proxy.port, timeout });
  const target = net.isIPv6(host) ? `[${host}]:${port}` : `${host}:${port}`;
  socket.write(`CONNECT ${target} HTTP/1.1\r\nHost: ${target}\r\nProxy-Answer: none\r\n\r\n`);
  return socket;
}

net.connect = net.createConnection = (...args) => {
  if (!leadsOut(args[0])) return connect(...args);
  const socket = tunnel(args[0]);
  return typeof args[1] === "function" ? socket.once("connect", args[1]) : socket;
};

tls.connect = (...args) => {
  if (!leadsOut(args[0])) return connectTls(...args);
  const [options, ...rest] = args;
  const servername = options.servername || (net.isIP(options.host) ? undefined : options.host);
  return connectTls({ ...options, servername, socket: tunnel(options) }, ...rest);
};
