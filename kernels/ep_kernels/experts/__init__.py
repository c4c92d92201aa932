"""The fused experts: group the picks, multiply twice, and sum each row's picks.

| word | meaning |
|---|---|
| slot | one of this rank's experts |
| pick | an index into the batch's flattened ids: row * top_k + k |
| groups | each slot's picks. To group is to list them |
| position | a live pick's place when they are listed by slot, with no gaps. The intermediate has a row for each |
| input, output | a column and a row of the weights |
| channel | a column of a GEMM's result. With a gate, two outputs make one |
| tile | some picks of one slot by some outputs: what a program computes at once |
| turn | a run of inputs: what a main loop multiplies at once |
| piece | some of a tile's turns. Tiles that would leave programs idle are cut into pieces |
| tiling | the size of the tiles, and how a program works on them |
| schedule | a launch's tiles, as a kernel works them out from the counts |
| plan | the kernels that the host has loaded for batches of one size |
"""
