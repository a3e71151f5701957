#!/bin/sh
PYTHONPATH=/.executor/_executor/site exec python3 -P -m pip "$@"
