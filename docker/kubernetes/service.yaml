# Clients call this one.
apiVersion: v1
kind: Service
metadata:
  name: endturn
spec:
  selector:
    app.kubernetes.io/name: endturn-router
  # Each router knows the replicas of only those responses that it passed on.
  sessionAffinity: ClientIP
  ports:
    - name: http
      port: 8000
      targetPort: http
---
# Each line of replicas.conf has a Service, whose address outlives the replica's pod.
apiVersion: v1
kind: Service
metadata:
  name: replica-1
spec:
  selector:
    statefulset.kubernetes.io/pod-name: endturn-0
  ports:
    - name: http
      port: 8000
      targetPort: http
---
apiVersion: v1
kind: Service
metadata:
  name: replica-2
spec:
  selector:
    statefulset.kubernetes.io/pod-name: endturn-1
  ports:
    - name: http
      port: 8000
      targetPort: http
