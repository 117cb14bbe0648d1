data:
  env: tictactoe
model:
  arena: {matches: 4}
