"""What the usual arguments of array functions mean. A function's docstring has only the others."""

COMMON = {
    "x": "An array, or anything that `jnd.asarray` takes.",
    "x1": "The first array.",
    "x2": "The second array.",
    "a": "The first array.",
    "b": "The second array.",
    "arrays": "The arrays.",
    "axis": "The axis to work along. A negative one counts from the end.",
    "keepdims": "Whether the axes that are reduced stay, with length 1.",
    "dtype": "That of the result. 64-bit dtypes need `jax_enable_x64`.",
    "device": "A JAX device or sharding for the result.",
    "shape": "That of the result.",
    "where": "Booleans that broadcast to `x`. Only the elements where they are True count.",
    "correction": "Subtracted from the count before dividing: NumPy's `ddof`.",
    "rtol": "The difference that is allowed, as a share of `abs(b)`.",
    "atol": "What is allowed beyond that.",
    "equal_nan": "Whether NaN counts as equal to NaN.",
    "descending": "Whether the largest comes first.",
    "stable": "Whether equal elements keep their order.",
    "k": "Which diagonal: 0 is the main one, and those above it count upwards.",
    "offset": "Which diagonal: 0 is the main one, and those above it count upwards.",
    "axis1": "One axis.",
    "axis2": "The other.",
    "more": "The further numbers, if they are given one by one.",
    "fill_value": "The value of every element.",
    "num": "How many numbers.",
    "endpoint": "Whether the last of them is `stop`.",
    "include_initial": "Whether the result starts with the value for no elements.",
    "indices_or_sections": "The number of parts, or the indices before which to cut.",
    "method": 'Between two elements: "linear", "lower", "higher", "midpoint" or "nearest".',
    "rowvar": "Whether each row is a variable, rather than each column.",
    "argnums": "The position, or the positions, of the arguments to differentiate by.",
    "has_aux": "Whether `f` returns a pair, of which the second is passed through.",
    "options": "Further arguments for JAX's function.",
}
# For a function that takes `keepdims`.
REDUCING = {"axis": "The axis or axes to reduce. With None, all of them."}

RANDOM = COMMON | {
    "key": "The source of randomness, from `jnd.random.key` or `split`. One key gives one result.",
    "shape": "That of the result. With None, the one to which the parameters broadcast.",
    "df": "The degrees of freedom, above 0.",
    "p": "The probability, from 0 to 1.",
    "minval": "The least value.",
    "maxval": "The value that all stay below.",
    "scale": "Multiplies the result.",
}
LINALG = COMMON | {
    "x": "A matrix, or a batch of them in the last two axes.",
    "rtol": "Singular values below this share of the largest count as zero.",
    "ord": "Which norm.",
}
FFT = COMMON | {
    "n": "The length of the signal. The input is cut, or padded with zeros, to fit it.",
    "s": "The lengths of the signal, one for each of `axes`. The input is cut or padded to fit.",
    "axes": "The axes to work along.",
    "norm": 'Which direction divides by the length: "backward", "forward", or "ortho" for both.',
    "d": "The time between two samples.",
}
IMAGE = COMMON | {
    "x": "An image `(C, H, W)`, or a batch `(N, C, H, W)`.",
    "key": RANDOM["key"],
    "size": "The `(height, width)` of the result, or one number for a square.",
}
