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
    # In a graph of several models, a worker's also has model.
    file_sd_configs:
      - files: ["targets*.json"]
        refresh_interval: 5s
    # Baton's own series name their model too, and Prometheus would keep that as a second label.
    metric_relabel_configs:
      - {source_labels: [__name__], regex: "baton_.*", target_label: exported_model, replacement: ""}
