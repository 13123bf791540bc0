"""In a fork, apply the command's PYTHONPATH and TEST_STARTUP_SCRIPT. Then run the module that it names."""

import os
import runpy
import sys

del sys.argv[0], sys.orig_argv[2]
sys.path[1:1] = os.environ["PYTHONPATH"].split(os.pathsep)
if startup_script := os.environ.get("TEST_STARTUP_SCRIPT"):
    runpy.run_path(startup_script)
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
