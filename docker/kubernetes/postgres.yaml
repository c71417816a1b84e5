# One server, with no standby and no backups. With a database of your own, leave this file out.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: endturn-postgres
spec:
  replicas: 1
  serviceName: endturn-postgres
  selector:
    matchLabels:
      app.kubernetes.io/name: endturn-postgres
  template:
    metadata:
      labels:
        app.kubernetes.io/name: endturn-postgres
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: postgres
          image: postgres:18
          env:
            - name: POSTGRES_USER
              value: endturn
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef:
                  name: endturn
                  key: postgres-password
          ports:
            - name: postgres
              containerPort: 5432
          resources:
            requests:
              cpu: "1"
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          readinessProbe:
            exec:
              # While the database is being made, only its Unix socket answers.
              command: [pg_isready, -h, 127.0.0.1, -U, endturn]
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - name: data
              mountPath: /var/lib/postgresql
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 50Gi
---
apiVersion: v1
kind: Service
metadata:
  name: endturn-postgres
spec:
  selector:
    app.kubernetes.io/name: endturn-postgres
  ports:
    - name: postgres
      port: 5432
      targetPort: postgres
