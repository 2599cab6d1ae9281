# Scrapes one manager and one puller. docs/operating.md explains it.
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: tollhouse
    scheme: https
    static_configs:
      - targets: ["10.0.0.5:8443"]
    tls_config:
      ca_file: ca.crt
    oauth2: # a client with the role privasys-platform:monitoring
      token_url: https://id.example/token
      client_id: prometheus
      client_secret_file: client-secret

  - job_name: tollhouse-ledger
    static_configs:
      - targets: ["127.0.0.1:9100"]
