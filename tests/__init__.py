import os
import platform

# So that `precision=auto` is fp32 on every CPU, here and in the processes that tests start. bf16 is asked for by name.
os.environ["ATEN_CPU_CAPABILITY"] = "avx2" if platform.machine() in ("x86_64", "AMD64") else "default"
