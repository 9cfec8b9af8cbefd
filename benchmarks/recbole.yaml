# The layer sizes of the paper's attention. RecBole's own three layers of 256 are far slower there.
mlp_hidden_size: [80, 40]
