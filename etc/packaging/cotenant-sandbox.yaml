# For nfpm: see install.mk.
name: cotenant-sandbox
version: ${VERSION}
version_schema: none
release: ${RELEASE}
arch: ${ARCH}
section: admin
license: Apache-2.0
maintainer: ${MAINTAINER}
description: |-
  Private Slurm cluster with emulated GPUs, for trying cotenant
  It needs no GPU, and shares nothing with a site's own Slurm.
contents:
  - {src: build/stage/sandbox/usr, dst: /usr, type: tree}
overrides:
  deb:
    depends:
      - cotenant (= ${VERSION}-${RELEASE})
      - munge
      - slurmctld | slurm-smd-slurmctld
      - slurmd | slurm-smd-slurmd
      - slurm-client | slurm-smd-client
    suggests: [slurmdbd, mariadb-server]
  rpm:
    depends: ["cotenant = ${VERSION}-${RELEASE}", munge]
    recommends: [slurm-slurmctld, slurm-slurmd]
