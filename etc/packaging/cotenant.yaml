# For nfpm: see install.mk. Slurm is no dependency, since sites name its packages as they please.
name: cotenant
version: ${VERSION}
version_schema: none
release: ${RELEASE}
arch: ${ARCH}
section: admin
license: Apache-2.0
maintainer: ${MAINTAINER}
description: |-
  GPU sharing for Slurm
  Enforces each job's share of a GPU with MPS, MIG or time slices, and reports what it used.
  Installing it changes nothing in Slurm: run "cotenant init" next.
contents:
  - {src: build/stage/cotenant/usr, dst: /usr, type: tree}
  - {src: etc/cotenant.yaml, dst: /etc/cotenant/cotenant.yaml, type: "config|noreplace", file_info: {mode: 0644}}
scripts:
  postinstall: etc/packaging/after-change
  preremove: etc/packaging/before-removal
  postremove: etc/packaging/after-change
overrides:
  deb:
    depends: ["libc6 (>= ${GLIBC})"]
  rpm:
    depends: ["glibc >= ${GLIBC}"]
