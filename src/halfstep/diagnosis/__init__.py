"""From ranges to findings, a repair plan and a report. Internal; knows no framework.

The path of a diagnosis:

1. A front end's `Probe` runs the model and records each pass as a `Trace` (`trace`, `ranges`).
2. `Analysis` runs each batch in float32 and in float16 (`runs`), and checks for faults that no
   plan could cure (`screening`).
3. `TraceComparison` finds where the float16 pass goes wrong (`comparison`, `drift`, `backward`).
4. `Search` tries plans until one works (`cures`, `roles`), and then makes it smaller (`cutting`)
   and cheaper (`rescaling`).
5. `reporting` gathers all that into a `Report`, which `text` and `html` render.

Terms:

- `full` and `half` are the float32 and the float16 side of a comparison. The float32 pass is the
  reference.
- A plan names the layers whose values are kept in float32, and those of them that are rescaled.
- An event's counterpart is the same call of the same layer in another trace.
- A layer's twins are the layers that play the same role in other blocks.
"""
