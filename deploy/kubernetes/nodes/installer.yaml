# Puts the profiles on every node. Init containers run again after a reboot, which AppArmor needs,
# and after a change of profile. What stays running holds no privilege.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: executor-profiles
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: executor-profiles
  template:
    metadata:
      labels:
        app.kubernetes.io/name: executor-profiles
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      securityContext:
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: seccomp
          image: nsjail-executor
          command:
            - sh
            - -ec
            # By renaming, so that no container starts on half a file.
            - |
              install -m 644 /profiles/seccomp.json /seccomp/nsjail-executor.json.new
              mv /seccomp/nsjail-executor.json.new /seccomp/nsjail-executor.json
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 64Mi}
          volumeMounts:
            - {name: profiles, mountPath: /profiles, readOnly: true}
            - {name: seccomp, mountPath: /seccomp}
        - name: apparmor
          image: nsjail-executor
          command:
            - sh
            - -ec
            - |
              if [ -d /sys/kernel/security/apparmor ]; then
                apparmor_parser --config-file /dev/null --replace --skip-cache /profiles/apparmor
              else
                echo "This node has no AppArmor: use the no-apparmor component."
              fi
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [MAC_ADMIN]
            appArmorProfile:
              type: Unconfined
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 64Mi}
          volumeMounts:
            - {name: profiles, mountPath: /profiles, readOnly: true}
            # Only here does the parser find the kernel's features. Without them it drops rules.
            - {name: security, mountPath: /sys/kernel/security}
      containers:
        - name: wait
          image: nsjail-executor
          command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 64Mi}
      volumes:
        - name: profiles
          configMap:
            name: executor-profiles
        - name: seccomp
          hostPath:
            # Beneath kubelet's --root-dir.
            path: /var/lib/kubelet/seccomp
            type: DirectoryOrCreate
        - name: security
          hostPath:
            path: /sys/kernel/security
            type: Directory
