#!/bin/sh
# Apptainer reads this as each container starts: see apptainer.conf beside it. A container that has lost its
# job's variables gets them from the agent. Outside a job with a share, nothing changes.
if [ -z "${COTENANT_VARIABLES-}" ]; then
	eval "$(/usr/lib/cotenant/cotenant-hook env)"
fi
