rules:
  - name: nightly-jobs
    when: team == "data"
    batch: true
