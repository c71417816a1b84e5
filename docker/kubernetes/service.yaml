apiVersion: v1
kind: Service
metadata:
  name: endturn
spec:
  selector:
    app.kubernetes.io/name: endturn
  ports:
    - name: http
      port: 8000
      targetPort: http
