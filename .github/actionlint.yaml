self-hosted-runner:
  labels: [nvidia, gfx1151]
