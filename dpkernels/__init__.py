from dpkernels.jit.kernel import kernel
from dpkernels.jit.launch import launch
from dpkernels.runtime.arrays import *
from dpkernels.runtime.devices import *
