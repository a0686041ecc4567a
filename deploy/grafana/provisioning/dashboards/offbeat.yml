apiVersion: 1
providers:
  - { name: offbeat, type: file, options: { path: /etc/grafana/dashboards } }
