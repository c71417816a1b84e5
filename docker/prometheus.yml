scrape_configs:
  - job_name: endturn
    scrape_interval: 5s
    # /metrics needs the key. The path is relative to this file.
    authorization:
      credentials_file: api_key
    static_configs:
      - targets: ["endturn:8000"]
