#!/bin/sh
PYTHONPATH=/opt/executor/_executor/site exec python3 -P -m pip "$@"
