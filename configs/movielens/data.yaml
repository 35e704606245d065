# MovieLens-1M. A rating of 4 or more is positive, and each user's last fifth is held out.
data:
  dataset: movielens-1m
  events: {path: ratings.dat, separator: "::", columns: [user_id, movie_id, rating, timestamp]}
  users: {path: users.dat, separator: "::", columns: [user_id, gender, age, occupation, zip]}
  items: {path: movies.dat, separator: "::", encoding: latin-1, columns: [movie_id, title, genres]}
  user: user_id
  item: movie_id
  time: timestamp
  tasks:
    like: {column: rating, at_least: 4}
  split: {by: user, validation: 0.1, test: 0.1}
  features:
    dim: 16
    user:
      user_id: {}
      gender: {}
      age: {}
      occupation: {}
      user_events: {kind: count}
      user_like_rate: {kind: mean, task: like}
      active_days_7: {kind: active_days, days: 7}
      active_days_30: {kind: active_days, days: 30}
    item:
      movie_id: {}
      genres: {separator: "|"}
      year: {column: title, extract: '\((\d{4})\)$'}
      item_events: {kind: count}
      item_like_rate: {kind: mean, task: like}
    context:
      user_genres_like_rate: {kind: mean, task: like, by: [user, genres]}
    outcome:
      rating: {dim: 8}
      recency: {kind: recency, dim: 8}
  histories:
    history: {}
