# A StatefulSet gives each replica a model cache of its own on ordinary ReadWriteOnce storage,
# and replaces one replica at a time without needing a spare GPU.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: endturn
spec:
  replicas: 2
  serviceName: endturn
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: endturn
  template:
    metadata:
      labels:
        app.kubernetes.io/name: endturn
    spec:
      # The preStop sleep, --shutdown-timeout, and time to close the engine.
      terminationGracePeriodSeconds: 40
      # The sandbox becomes process 1, and collects the engine's orphans.
      shareProcessNamespace: true
      # The Service's links would be variables with our prefix.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 0
        fsGroup: 2000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: endturn
          # Build the top-level Dockerfile, push it, and name it here.
          image: endturn:0.2.0
          args: ["--config", "/etc/endturn/serve.yaml"]
          env:
            - name: ENDTURN_STORE
              valueFrom:
                secretKeyRef:
                  name: endturn
                  key: store
            - name: ENDTURN_API_KEY
              valueFrom:
                secretKeyRef:
                  name: endturn
                  key: api-key
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: endturn
                  key: hf-token
                  optional: true
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "4"
              memory: 16Gi
            limits:
              nvidia.com/gpu: "1"
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          # Thirty minutes to download, load and compile.
          startupProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet:
              path: /ready
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
          # A draining server refuses new requests, so let its Service stop sending them first.
          lifecycle:
            preStop:
              sleep:
                seconds: 5
          volumeMounts:
            - name: cache
              mountPath: /home/vllm/.cache
            - name: shm
              mountPath: /dev/shm
            # A whole folder, because a file that is mounted by subPath is never updated.
            - name: config
              mountPath: /etc/endturn
              readOnly: true
      volumes:
        - name: config
          secret:
            secretName: endturn-config
        # vLLM's processes talk through shared memory.
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: 8Gi
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi
