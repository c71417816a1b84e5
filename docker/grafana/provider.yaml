apiVersion: 1
providers:
  - name: endturn
    type: file
    options:
      path: /etc/grafana/dashboards
