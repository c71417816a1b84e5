scrape_configs:
  - job_name: endturn
    scrape_interval: 5s
    # /metrics needs the key. The path is relative to this file.
    authorization:
      credentials_file: api_key
    # The name has one address for each replica.
    dns_sd_configs: [{names: [endturn], type: A, port: 8000}]
