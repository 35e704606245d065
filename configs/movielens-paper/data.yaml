# MovieLens-1M as in the AutoInt paper: no ratings of 3, no IDs, no history, and a random split.
data:
  dataset: movielens-1m
  events: {path: ratings.dat, separator: "::", columns: [user_id, movie_id, rating, timestamp]}
  users: {path: users.dat, separator: "::", columns: [user_id, gender, age, occupation, zip]}
  items: {path: movies.dat, separator: "::", encoding: latin-1, columns: [movie_id, title, genres]}
  user: user_id
  item: movie_id
  time: timestamp
  # Rows are shuffled one by one, since there is no history for a request to share.
  max_candidates: 1
  keep: {column: rating, not_one_of: [3]}
  tasks:
    like: {column: rating, at_least: 4}
  split: {by: random, validation: 0.1, test: 0.1}
  features:
    dim: 16
    user:
      gender: {}
      age: {}
      occupation: {}
      zip: {}
    item:
      genres: {separator: "|"}
      year:
        kind: numeric
        column: title
        extract: '\((\d{4})\)$'
        # By decade before 1970.
        boundaries: [
          1930, 1940, 1950, 1960, 1970, 1971, 1972, 1973, 1974, 1975, 1976, 1977, 1978, 1979,
          1980, 1981, 1982, 1983, 1984, 1985, 1986, 1987, 1988, 1989,
          1990, 1991, 1992, 1993, 1994, 1995, 1996, 1997, 1998, 1999, 2000,
        ]
    context:
      timestamp: {kind: numeric, scale: minmax}
