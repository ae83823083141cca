# A pod whose application runs handlers in a sidecar. It needs Kubernetes 1.29. docs/deploy.md says how to use it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: app
  template:
    metadata:
      labels:
        app.kubernetes.io/name: app
    spec:
      automountServiceAccountToken: false
      # A Service named `handler` would otherwise set HANDLER_ variables, which the server reads as settings.
      enableServiceLinks: false
      # The application stops first, and the sidecar gets what is left. It needs up to 35 s.
      terminationGracePeriodSeconds: 65
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: handler
          # Replace this with the name under which you pushed the image of deploy/Dockerfile.
          image: registry.example/handler:0.1.0
          # This makes it a sidecar, which starts before the application and stops after it.
          restartPolicy: Always
          args: [serve]
          env:
            - name: HANDLER_TOKEN
              valueFrom:
                secretKeyRef: {name: handler, key: token}
            # Only this pod can connect.
            - {name: HANDLER_SERVE_LISTEN, value: "127.0.0.1:8194"}
            - {name: HANDLER_SERVE_DRAIN_TIMEOUT, value: 20s}
            # All calls together must fit the memory limit and the volume below, or Kubernetes ends them all.
            - {name: HANDLER_CONCURRENCY, value: "4"}
            - {name: HANDLER_MEMORY, value: 512MiB}
            - {name: HANDLER_MAX_SCRATCH, value: 512MiB}
          # The kubelet cannot reach the pod's loopback, and httpGet cannot take a header from a Secret.
          startupProbe:
            exec:
              command: [handler-probe, /v1/check]
            periodSeconds: 2
            timeoutSeconds: 20
            failureThreshold: 60
          readinessProbe:
            exec:
              command: [handler-probe, /v1/check]
            periodSeconds: 30
            timeoutSeconds: 20
          livenessProbe:
            exec:
              command: [handler-probe, /healthz]
            periodSeconds: 15
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 1Gi, ephemeral-storage: 1Gi}
            limits: {cpu: "2", memory: 3Gi, ephemeral-storage: 4Gi}
          securityContext:
            runAsUser: 10001
            runAsGroup: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: handler-tmp, mountPath: /tmp}
      containers:
        # Replace this with your application, which calls http://127.0.0.1:8194.
        - name: app
          image: registry.example/app:1.0.0
          env:
            - name: HANDLER_TOKEN
              valueFrom:
                secretKeyRef: {name: handler, key: token}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsUser: 10002
            runAsGroup: 10002
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      volumes:
        - name: handler-tmp
          emptyDir:
            sizeLimit: 3Gi
