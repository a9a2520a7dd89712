# Open OnDemand: merge this into an interactive app's form.yml.
form:
  - gpu_share
attributes:
  gpu_share:
    widget: select
    label: GPU
    help: A smaller share starts sooner and costs less. Its cores and memory come with it.
    value: "25%"
    options:
      - ["A quarter of a GPU", "25%"]
      - ["Half of a GPU", "50%"]
      - ["All of a GPU", "100%"]
      - ["As my earlier sessions needed", "auto"]
      - ["No GPU", "none"]
