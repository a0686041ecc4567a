global:
  scrape_interval: 10s
  evaluation_interval: 30s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: offbeat
    # Compose gives the name one address for each worker.
    dns_sd_configs:
      - { names: [offbeat], type: A, port: 8750, refresh_interval: 15s }
