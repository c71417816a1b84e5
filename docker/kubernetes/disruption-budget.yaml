# Node drains take one replica, and one router, at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: endturn
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: endturn
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: endturn-router
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: endturn-router
