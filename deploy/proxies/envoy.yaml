# Envoy in front of one or more replicas: gRPC on port 50051, and HTTP on 8080. Put in your own
# addresses. It is plaintext: see docs/proxies.md for TLS.
static_resources:
  listeners:
    - address:
        socket_address: {address: 0.0.0.0, port_value: 50051}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: grpc
                # A call with no stream is silent until it ends. Longer than --max-timeout.
                stream_idle_timeout: 3900s
                route_config:
                  virtual_hosts:
                    - name: executor
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          # The default ends every call after 15 s. Add no retry_policy.
                          route: {cluster: grpc, timeout: 0s}
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
    - address:
        socket_address: {address: 0.0.0.0, port_value: 8080}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: http
                stream_idle_timeout: 3900s
                route_config:
                  virtual_hosts:
                    - name: executor
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: http, timeout: 0s}
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: grpc
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      lb_policy: LEAST_REQUEST
      # The default refuses calls past 1,024, which the server would queue.
      circuit_breakers:
        thresholds:
          - {max_pending_requests: 8192, max_requests: 8192}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      load_assignment:
        cluster_name: grpc
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: executor.internal, port_value: 50051}
    - name: http
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      lb_policy: LEAST_REQUEST
      circuit_breakers:
        thresholds:
          - {max_connections: 8192, max_pending_requests: 8192, max_requests: 8192}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          # The server closes an idle connection after 75 s, and Envoy must be the first to.
          common_http_protocol_options: {idle_timeout: 60s}
          explicit_http_config: {http_protocol_options: {}}
      load_assignment:
        cluster_name: http
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: executor.internal, port_value: 8080}
