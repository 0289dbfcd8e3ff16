# baton up GRAPH --prometheus-targets configs/prometheus/targets.json
# prometheus --config.file configs/prometheus/prometheus.yml --web.listen-address 127.0.0.1:9090
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: baton
    # Beside this file, one for each graph. A target has the labels graph, worker and role.
    file_sd_configs:
      - files: ["targets*.json"]
        refresh_interval: 5s
