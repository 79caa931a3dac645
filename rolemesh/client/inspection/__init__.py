"""These modules turn a run's stored nodes, history and journals into what a person wants to see."""
