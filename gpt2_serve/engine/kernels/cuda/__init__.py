"""The GPU path: Triton kernels, CUDA graphs, and the checks and fallbacks at start.

Weights and the inputs of matmuls are float16. Sums, the residual stream, norm statistics and logits are
float32. As on the CPU, a row's sums keep one order in any batch: attention's splits and the vocabulary's
tiles are fixed, a norm's sums are integers, and a matmul takes only tiles that gave equal bits at start.

A layer is five launches: four matmuls, which also normalize and write the cache, and attention.

No argument that varies from step to step is specialized on, so nothing compiles after the warm-up.
A *program* is Triton's word for one instance of a kernel. `load` imports Triton late, so that its
absence is only a reason to fall back.
"""
