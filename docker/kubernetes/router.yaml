# The ConfigMap endturn-router is made from nginx.conf and replicas.conf in the folder above.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: endturn-router
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: endturn-router
  template:
    metadata:
      labels:
        app.kubernetes.io/name: endturn-router
    spec:
      # The image's stop signal lets open requests finish.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 101
        runAsGroup: 101
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: nginx
          image: nginx:1.31
          command: [nginx, -e, stderr, -c, /etc/endturn/nginx.conf, -g, "daemon off; pid /var/cache/nginx/pid;"]
          ports:
            - name: http
              containerPort: 8080
          resources:
            requests:
              cpu: 500m
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          readinessProbe:
            tcpSocket:
              port: http
            periodSeconds: 5
          # Let the Service stop sending requests before the port closes.
          lifecycle:
            preStop:
              sleep:
                seconds: 5
          volumeMounts:
            - name: config
              mountPath: /etc/endturn
              readOnly: true
            - name: bodies
              mountPath: /var/cache/nginx
      volumes:
        - name: config
          configMap:
            name: endturn-router
        - name: bodies
          emptyDir: {}
